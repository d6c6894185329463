from dcp_inspect.cli import main

raise SystemExit(main())

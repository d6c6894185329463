"""Run the benchmarks and print a Markdown table: python -m benchmarks [name ...]"""

import argparse
import tempfile
from importlib import import_module
from pathlib import Path


def main() -> None:
    sources = sorted(Path(__file__).parent.glob("[a-z]*.py"))
    known = [source.stem for source in sources if "\ndef run(" in source.read_text("utf-8")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(known)}")
    parser.add_argument("--scale", type=float, default=1.0, help="shrink the inputs for a trial")
    args = parser.parse_args()
    if unknown := set(args.names) - set(known):
        parser.error(f"no benchmark named {', '.join(sorted(unknown))}")
    print("| measure | result | target | raw figures |\n| --- | --- | --- | --- |")
    for name in args.names or known:
        with tempfile.TemporaryDirectory() as work:
            for result in import_module(f"benchmarks.{name}").run(Path(work), args.scale):
                print(result.line(), flush=True)


if __name__ == "__main__":
    main()

"""Runs a function on fresh ranks, for `launch`, round trips and `simulate`.

Four kinds of process take part:

  1. The caller (`launch`, `client`, `monitor`) orders a launch and follows it.
  2. One server (`server`) imports torch once, and stays for later launches.
  3. A supervisor (`server`) is forked from it for each launch, and starts and ends the ranks.
  4. Each rank (`rank`) joins the process group and calls the function.

The caller is never forked, so its threads and its CUDA context do no harm, and its main module is
never imported again.
"""

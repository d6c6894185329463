"""Round trips: a real save on one mesh, a real load on another, judged by the ranks' memory.

`roundtrip`, `matrix` and `resume` hold the public calls. Each hands its options to `runner`, which
has every rank run the saves and loads in `phases`. A saving rank writes down its values (`truth`).
A loading rank makes its state wrong (`scramble`), loads, and compares. `verdict` turns the ranks'
answers into findings.
"""

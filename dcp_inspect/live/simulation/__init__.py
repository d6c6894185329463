"""`simulate`: what each rank of a job would hold, without the cluster and without the memory.

In a fresh process for each rank that is run, `rank` calls the user's `build` under torch's fake
process group. `hollow` keeps its tensors from taking memory, `devices` reads GPUs as the CPU, and
`tracing` watches how it uses its rank. In the caller, `choosing` decides which ranks to run,
`deriving` works out the others, and `assembly` joins them. `saving`, `checkpoint` and `findings`
say what a save would do, and `job` is the result that users hold.
"""

"""What the benchmarks of inference servers share: cases, random weights, turns and the table.

`schedule` starts each engine as a process and gives it turns alone on the GPU. A server's own
package says what that process runs.
"""

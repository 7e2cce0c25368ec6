"""The parts of `tracing.capture`, which reads a model by watching it run on real tensors.

`torch.export` and `make_fx` also list a forward's operations, but neither can tell that the next
call will take the same path through its Python. `watching` and `state` check that. `entries` and
`operations` turn the operations into layers.
"""

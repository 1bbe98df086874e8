"""What a server's quantisation methods hold once they have loaded, and before they repack.

SGLang's methods descend from vLLM's, and name their tensors alike. So the readers are shared, and
an adapter says only which of its methods each one serves.
"""

"""The layers and weights of a model: listing, selecting, masking, copying and running them."""

"""Running a graph as a layer, whose products are real Linears and convolutions."""

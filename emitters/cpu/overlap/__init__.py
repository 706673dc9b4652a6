"""Overlapping a tile's transfers with the computation of the tile before it. Emitters know nothing of this."""

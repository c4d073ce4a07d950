"""Sum-product optimization, after SPOOF (Elgamal et al. 2017).

A region of the graph is lifted to sums of products over named indices, general laws find a cheaper way to compute
those, and that plan becomes ordinary operators again.
"""

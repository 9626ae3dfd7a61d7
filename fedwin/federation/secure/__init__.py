"""Secure aggregation: the server learns the sum of the sites' contributions, and none of its terms.

It is the protocol of Bonawitz et al. (2017) for a server that may lie. As in SecAgg+ (Bell et al., 2020),
a site of a large federation shares masks with a few neighbours only. One attempt takes five exchanges:

1. keys: each site offers two fresh public keys, signed with its kit's key.
2. shares: it splits its mask key and its seed among all, and seals each share for its holder.
3. the work itself: it adds a mask for each neighbour, which that one subtracts, and one from its own seed.
4. confirm: it signs the list of sites whose masked terms arrived.
5. unmask: given enough such signatures, it reveals its share of each listed site's seed, and of each
   other site's mask key.
"""

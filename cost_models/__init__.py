"""Device profiles, and the cost model that estimates kernel execution time from them."""

# Sparse matrices, given as the arrays `data`, `indices` and `indptr` of SciPy's CSR format.
spec: 1

blocks:
  # The product with a vector x, or with each column of a matrix x.
  csr_matvec(data, indices, indptr, x): segment_reduce((data if x.ndim == 1 else data[:, None]) * x[indices], indptr)

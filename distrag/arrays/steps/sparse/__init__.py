"""The steps and folds that are specific to sparse matrices.

An *entry* is a stored value, which may be zero. A *cell* is any position in the matrix, stored or
not. Rows are picked and joined by the steps for ragged arrays, in the parent package.
"""

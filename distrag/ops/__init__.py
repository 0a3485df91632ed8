"""Functions of several arrays, and PCA. Each takes in-memory arrays or lazy collections."""

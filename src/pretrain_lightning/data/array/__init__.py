"""Array sources: files, named data sets and data modules."""

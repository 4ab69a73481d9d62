# A CSV file in the run directory.
name: csv

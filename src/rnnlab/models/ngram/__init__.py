"""Back-off n-gram models: the table, Kneser-Ney estimation and ARPA files."""

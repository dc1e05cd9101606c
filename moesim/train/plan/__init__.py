"""How the work is divided: degrees, ranks, stages, and the rules that make a plan legal."""

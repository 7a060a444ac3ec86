"""Each paper's claims, and the rules that give them verdicts."""

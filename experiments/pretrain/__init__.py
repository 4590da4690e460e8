"""Training a small model of TabPFN v2's architecture, on synthetic tables only."""

"""The verifiable instructions of IFEval (Zhou et al. 2023), and the counting that they need."""

"""The one `forward` of PPO, ClipPPO, KLPEN, MAPPO, IPPO, A2C and REINFORCE."""

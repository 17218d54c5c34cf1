"""`egopipe rollout`: a policy in closed loop with a simulator."""

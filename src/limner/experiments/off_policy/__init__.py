"""Off-policy evaluation: the click rate of another policy, estimated from logged impressions."""

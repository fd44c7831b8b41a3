"""tune: finds the few nodes that must stay in float32."""

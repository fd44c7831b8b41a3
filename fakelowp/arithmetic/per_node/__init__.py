"""From a profile to one node's arithmetic: selectors, rules, and the record that results."""

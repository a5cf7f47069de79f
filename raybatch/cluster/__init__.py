"""Everything that touches Ray: starting or joining a cluster, gangs, dispatch, submission."""

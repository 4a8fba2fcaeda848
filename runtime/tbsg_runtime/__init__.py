"""Everything needed to answer a query. Imports no torch and no other package of ours."""

"""The processes of a cluster, other than its routers: the model servers and the master, and how they are started."""

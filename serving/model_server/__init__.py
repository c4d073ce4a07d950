"""A model server: the queues and instances of the models that it has been given."""

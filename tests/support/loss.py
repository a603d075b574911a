"""Leaves a deployment with its stores and an empty database."""

import uuid


def lose_catalog(world, postgres):
    name = f"test_{uuid.uuid4().hex}"
    postgres.create_database(name)
    world.settings["catalog"] = postgres.url(name)

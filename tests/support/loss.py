"""Leaves a deployment with its stores and an empty database."""


def lose_catalog(world, postgres):
    world.settings["catalog"] = postgres.empty_database()

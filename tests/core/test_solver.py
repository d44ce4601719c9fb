"""Config ids."""

from dataclasses import dataclass, field

from solvent.core.solver import Config, stored_as


def test_a_renamed_config_field_keeps_its_word_in_the_id():
    @dataclass(frozen=True)
    class Renamed(Config):
        m: int
        ping_pong: bool = field(default=False, metadata=stored_as("turns"))

    assert (str(Renamed(64, ping_pong=True)), str(Config())) == ("m=64,turns=True", "default")

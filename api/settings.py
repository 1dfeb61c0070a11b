"""The service's settings, each read from a SHARDWRIGHT_* variable."""

import ipaddress
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, SecretStr, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from planner.errors import InvalidInputError
from planner.schema import describe

MIB = 2**20
GIB = 2**30


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="SHARDWRIGHT_", env_ignore_empty=True, allow_inf_nan=False)

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    token: SecretStr | None = None
    allowed_hosts: Annotated[tuple[str, ...], NoDecode] = ()
    database_url: SecretStr = SecretStr("sqlite:///shardwright.db")
    retention_days: PositiveFloat | None = None
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    solvers: int = Field(2, ge=0, le=256)
    solve_timeout_s: PositiveFloat = 900
    solve_memory_gib: PositiveFloat = 8
    lease_s: float = Field(20, ge=1)
    max_attempts: PositiveInt = 5
    worker_wait_s: PositiveFloat = 600

    max_body_mib: PositiveFloat = 64
    max_tensors_gib: PositiveFloat = 16
    max_queued_jobs: PositiveInt = 1000

    @field_validator("allowed_hosts", mode="before")
    @classmethod
    def _split_at_commas(cls, hosts: Any) -> Any:
        return hosts.lower().replace(",", " ").split() if isinstance(hosts, str) else hosts

    @field_validator("token")
    @classmethod
    def _fits_in_a_header(cls, token: SecretStr | None) -> SecretStr | None:
        if token is None:
            return None
        text = token.get_secret_value().strip()
        if not (text and text.isascii() and text.isprintable()):
            raise ValueError("use printable ASCII characters, such as those of `openssl rand -hex 32`.")
        return SecretStr(text)

    @model_validator(mode="after")
    def _others_need_a_token(self) -> Self:
        if self.token is None and not is_loopback(self.host):
            raise ValueError(
                f"Listening on {self.host!r} lets other machines in, so it needs a token. "
                "Set SHARDWRIGHT_TOKEN, for example to the output of `openssl rand -hex 32`."
            )
        return self

    @property
    def heartbeat_s(self) -> float:
        """Several heartbeats fit in a lease, and a cancellation is noticed within a second."""
        return min(1.0, self.lease_s / 5)


def read_settings(**options: Any) -> Settings:
    """Options that are not None win over the environment."""
    try:
        return Settings(**{name: value for name, value in options.items() if value is not None})
    except ValidationError as error:
        raise InvalidInputError(describe(error)) from None


def ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    address = ip_address(host)
    return address.is_loopback if address else host == "localhost"

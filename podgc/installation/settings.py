"""Reads an install's settings from its Deployment, or else from its settings ConfigMap."""

from collections.abc import Callable, Mapping
from pathlib import PurePosixPath
from typing import Any

from msgspec import Struct

from podgc.errors import PodgcError
from podgc.installation.client import (
    CONFIG_MAPS,
    DEPLOYMENTS,
    SETTINGS_SUFFIX,
    ConfigMap,
    ForbiddenError,
    InstallClient,
    InstallName,
)
from podgc.policy.loader import parse_policy
from podgc.policy.schema import Policy, get_policy_flags
from podgc.policy.scope import Scope

# Converts environment variables to the option values of `podgc run`, or raises ValueError.
type EnvParser = Callable[[Mapping[str, str | None]], Mapping[str, Any]]

_ENV_PREFIX = "PODGC_"
_DEFAULT_LEASE_NAME = "podgc"


class _ApiStruct(Struct, frozen=True, rename="camel"):
    pass


class _EnvVar(_ApiStruct, frozen=True):
    name: str
    value: str = ""
    value_from: object = None


class _EnvFromSource(_ApiStruct, frozen=True):
    prefix: str = ""


class _VolumeMount(_ApiStruct, frozen=True):
    name: str
    mount_path: str
    sub_path: str = ""


class _Container(_ApiStruct, frozen=True):
    name: str
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: tuple[_EnvVar, ...] = ()
    env_from: tuple[_EnvFromSource, ...] = ()
    volume_mounts: tuple[_VolumeMount, ...] = ()


class _KeyToPath(_ApiStruct, frozen=True):
    key: str
    path: str


class _ConfigMapVolume(_ApiStruct, frozen=True):
    name: str
    items: tuple[_KeyToPath, ...] = ()


class _Volume(_ApiStruct, frozen=True):
    name: str
    config_map: _ConfigMapVolume | None = None


class _PodSpec(_ApiStruct, frozen=True):
    containers: tuple[_Container, ...]
    volumes: tuple[_Volume, ...] = ()


class _Template(_ApiStruct, frozen=True):
    spec: _PodSpec


class _Spec(_ApiStruct, frozen=True):
    template: _Template


class Deployment(_ApiStruct, frozen=True):
    """The methods raise ValueError for an unsupported spec, without quoting possible secrets."""

    spec: _Spec

    def get_env_vars(self) -> dict[str, str | None]:
        """Return the PODGC_ variables. A value that is resolved only at pod start is None."""
        return {
            each.name: None if each.value_from or "$(" in each.value else each.value
            for each in self._get_container().env
            if each.name.startswith(_ENV_PREFIX)
        }

    def has_env_from(self) -> bool:
        """Return True if an `envFrom` source could set more PODGC_ variables."""
        prefixes = (source.prefix for source in self._get_container().env_from)
        return any(_ENV_PREFIX.startswith(p[: len(_ENV_PREFIX)]) for p in prefixes)

    def find_config_map_key(self, file: str) -> tuple[str, str]:
        """Return the name and the key of the ConfigMap that is mounted at the path `file`."""
        path, volumes = PurePosixPath(file), {v.name: v for v in self.spec.template.spec.volumes}
        parents = (
            m for m in self._get_container().volume_mounts if path.is_relative_to(m.mount_path)
        )
        mount = max(parents, key=lambda each: len(each.mount_path), default=None)
        if not (mount and (source := volumes.get(mount.name, _Volume("")).config_map)):
            raise ValueError("its policy file is not mounted from a ConfigMap")
        subpath = str(mount.sub_path / path.relative_to(mount.mount_path))
        return source.name, next(
            (item.key for item in source.items if item.path == subpath), subpath
        )

    def _get_container(self) -> _Container:
        containers = self.spec.template.spec.containers
        named = [each for each in containers if each.name == "podgc"] or containers
        if len(named) != 1:
            raise ValueError("none of its containers is named podgc")
        *program, last = ("", *named[0].command, *named[0].args)
        if last != "run" or (program[-1] and PurePosixPath(program[-1]).name != "podgc"):
            raise ValueError(
                "its args are not just `run`; set options with PODGC_ environment variables"
            )
        return named[0]


class InstallSettings(Struct, frozen=True):
    name: InstallName
    lease: InstallName
    scope: Scope
    is_dry_run: bool
    elects_leader: bool
    archive: str | None
    # The values of the policy flags that are set, by `PolicyFlag.name`.
    limits: Mapping[str, object]
    # The name and the key of the ConfigMap that contains the policy file.
    policy_source: tuple[str, str] | None
    # True if the Deployment has an `envFrom` that could set more options.
    may_be_incomplete: bool

    def apply_limits(self, policy: Policy) -> Policy:
        for flag in get_policy_flags():
            if flag.name in self.limits:
                policy = flag.apply(policy, self.limits[flag.name])
        return policy


async def read_settings(
    client: InstallClient, name: InstallName, parse_env: EnvParser
) -> InstallSettings | None:
    """Return None if the install does not exist."""
    source: Deployment | _SettingsConfigMap | None
    try:
        source = await client.get_object(DEPLOYMENTS, name, Deployment)
    except ForbiddenError as error:
        source = await _read_settings_config_map(client, name, error)
    if source is None:
        return None
    try:
        values = parse_env(source.get_env_vars())
        policy_source = source.find_config_map_key(values["policy"]) if "policy" in values else None
    except ValueError as error:
        kind = "Deployment" if isinstance(source, Deployment) else "settings"
        raise PodgcError(f"cannot interpret the {kind} of the install {name}: {error}") from None
    return InstallSettings(
        name,
        lease=InstallName(
            values.get("lease_namespace", name.namespace),
            values.get("lease_name", _DEFAULT_LEASE_NAME),
        ),
        scope=Scope(values.get("namespace"), values.get("selector")),
        is_dry_run=values.get("dry_run", False),
        elects_leader=values.get("leader_elect", False),
        archive=values.get("archive"),
        limits={flag.name: values[flag.name] for flag in get_policy_flags() if flag.name in values},
        policy_source=policy_source,
        may_be_incomplete=isinstance(source, Deployment) and source.has_env_from(),
    )


async def read_policy(client: InstallClient, settings: InstallSettings) -> Policy:
    if not settings.policy_source:
        return settings.apply_limits(Policy())
    name, key = settings.policy_source
    target = settings.name._replace(name=name)
    config_map = await client.get_object(CONFIG_MAPS, target, ConfigMap)
    if not config_map or key not in config_map.data:
        raise PodgcError(
            f"the install {settings.name} takes its policy from {key} in the ConfigMap "
            f"{target}, which is missing"
        )
    return settings.apply_limits(parse_policy(config_map.data[key].encode(), f"ConfigMap {target}"))


class _SettingsConfigMap(Struct, frozen=True):
    """The chart's copy of the settings, for users who may not read the Deployment."""

    env_vars: Mapping[str, str]
    policy_config_map: str

    def get_env_vars(self) -> Mapping[str, str]:
        return self.env_vars

    def find_config_map_key(self, file: str) -> tuple[str, str]:
        return self.policy_config_map, file


async def _read_settings_config_map(
    client: InstallClient, name: InstallName, deployment_error: ForbiddenError
) -> _SettingsConfigMap:
    target = name._replace(name=name.name + SETTINGS_SUFFIX)
    try:
        config_map = await client.get_object(CONFIG_MAPS, target, ConfigMap)
    except ForbiddenError as error:
        raise ForbiddenError(
            f"{error.permission}, nor {deployment_error.permission}; the chart value "
            "policyReaders grants the first permission"
        ) from None
    if config_map is None:
        raise ForbiddenError(
            f"{deployment_error.permission}, and there is no ConfigMap {target} to read instead"
        )
    if not (policy_config_map := (config_map.metadata.annotations or {}).get("podgc/policy")):
        raise PodgcError(f"the ConfigMap {target} has no annotation podgc/policy")
    # The chart sets these variables in every install, and omits them from the ConfigMap.
    constants = {
        "PODGC_POLICY": "policy.yaml",
        "PODGC_LEADER_ELECT": "true",
        "PODGC_LEASE_NAME": name.name,
    }
    return _SettingsConfigMap(config_map.data | constants, policy_config_map)

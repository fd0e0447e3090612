//! The settings of a group (a kind of worker that usher can start) whose machines are rented by the
//! hour: the account that pays, and the kind of machine to rent.

use std::{fmt, str::FromStr, time::Duration};

use serde::{Deserialize, Serialize};

use crate::protocol::{base_url::BaseUrl, secret::Secret};

/// An account at a cloud, and how to call it.
///
/// Each launch record stores this as JSON, so the names of the fields must never change.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CloudAccount {
    /// The root of the cloud's API, without a version such as `/v2`.
    pub api_url: BaseUrl,
    /// The key is never stored, so it is `None` in an account that was read from the store.
    #[serde(skip)]
    pub api_key: Option<Secret>,
    /// The SHA-256 of the key in hex, by which a stored account finds its key again.
    pub key_digest: String,
    /// The least time between two calls of one kind. `None` follows the cloud's published limits.
    pub call_gap: Option<Duration>,
    /// How long a new machine may be missing from the cloud's list.
    pub list_lag: Duration,
}

impl Eq for CloudAccount {}

impl CloudAccount {
    /// Makes an account with the defaults for everything else.
    pub fn new(api_url: BaseUrl, api_key: Secret) -> Self {
        Self {
            api_url,
            key_digest: api_key.digest().hex(),
            api_key: Some(api_key),
            call_gap: None,
            list_lag: Duration::from_secs(60),
        }
    }
}

/// The kind of machine that a group rents.
///
/// The store keeps it as JSON in a group's last good template, so the names must not change.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RentalSettings {
    /// The cloud's name for the GPU.
    pub gpu: String,
    /// The least memory of each GPU, in GB.
    pub gpu_memory: Option<u32>,
    /// The size of the container's disk, in GB.
    pub disk: u32,
    /// The oldest version of CUDA that the host's driver may offer.
    pub cuda: Option<MajorMinor>,
    /// Whether only hosts in the cloud's vetted data centres may be rented.
    pub secure: bool,
    /// The version of the image's C library, which has to run the gateway's executable.
    pub glibc: MajorMinor,
    pub arch: Architecture,
    /// How long a worker may be without a gateway before it removes its own machine.
    pub orphan_timeout: Duration,
}

impl Default for RentalSettings {
    fn default() -> Self {
        Self {
            gpu: String::new(),
            gpu_memory: None,
            // This holds an engine's image and a model of 8 billion parameters, with room to spare.
            disk: 60,
            cuda: None,
            secure: false,
            // Ubuntu 22.04 has this version, and is the oldest base of the usual engine images.
            glibc: MajorMinor(2, 35),
            arch: Architecture::X86_64,
            orphan_timeout: Duration::from_secs(900),
        }
    }
}

/// A version such as 12.8. It is not a decimal number: 12.10 comes after 12.9.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct MajorMinor(pub u16, pub u16);

impl FromStr for MajorMinor {
    type Err = &'static str;

    /// Reads `12.8`, `13` (as 13.0) or `2.2.5` (as 2.2).
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers: Result<Vec<u16>, _> = text.split('.').map(str::parse).collect();
        match numbers.as_deref() {
            Ok(&[major]) => Ok(Self(major, 0)),
            Ok(&[major, minor] | &[major, minor, _]) => Ok(Self(major, minor)),
            _ => Err("write a version in quotes, like \"12.8\" for CUDA or \"2.35\" for glibc"),
        }
    }
}

impl fmt::Display for MajorMinor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// A kind of processor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Architecture {
    X86_64,
    Aarch64,
}

impl Architecture {
    pub const ALL: [Self; 2] = [Self::X86_64, Self::Aarch64];

    /// Returns the name that `uname -m` prints, which the config uses too.
    pub fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::Aarch64 => "aarch64",
        }
    }
}

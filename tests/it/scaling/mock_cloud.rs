//! Runs one of the mock clouds in `tests/clouds`, whose machines are local processes.

use std::{
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
};

use super::*;

/// The key that the mocks accept.
const ACCOUNT_KEY: &str = "the-cloud-account-key-5f1c9a";

/// A running mock. Dropping it ends the mock and its machines.
pub struct MockCloud {
    process: Child,
    pub account: MockAccount,
}

/// The way to a running mock.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct MockAccount {
    /// The cloud's name as a provider.
    name: &'static str,
    port: u16,
}

impl MockCloud {
    pub fn start(name: &'static str) -> Self {
        let script = format!("{}/tests/clouds/{name}.py", env!("CARGO_MANIFEST_DIR"));
        let mut process = Command::new("python3")
            .args([&script, "--no-rate-limits"])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let first = lines.next().expect("the mock prints its URL").unwrap();
        let port = first.rsplit(':').next().unwrap().split(['/', '"']).next();
        let port = port.unwrap().parse().unwrap();
        // The mock prints each call, and would block on a full pipe.
        std::thread::spawn(move || lines.count());
        let account = MockAccount { name, port };
        Self { process, account }
    }
}

impl Drop for MockCloud {
    fn drop(&mut self) {
        let _ = kill(Pid::from_raw(self.process.id() as i32), Signal::SIGTERM);
        let _ = self.process.wait();
    }
}

impl MockAccount {
    /// Returns a group's keys for this cloud, apart from `command`.
    pub fn group_toml(self) -> String {
        // The machines run on this system, so they have whichever glibc the tests were built with.
        format!(
            "provider = '{}'\napi_url = 'http://127.0.0.1:{}'\napi_key = '{ACCOUNT_KEY}'\n\
             gpu = 'RTX 4090'\nimage = 'engine'\nsecure = true\nprice = 1.5\n\
             arch = '{}'\nglibc = '99'\ncall_gap = '20ms'\nlist_lag = '2s'",
            self.name,
            self.port,
            std::env::consts::ARCH
        )
    }

    /// Returns the account that a group's TOML names, if it was made by [`Self::group_toml`].
    pub fn named_in(group_toml: &str) -> Option<Self> {
        let (_, rest) = group_toml.split_once("api_url = 'http://127.0.0.1:")?;
        let port = rest.split('\'').next()?.parse().ok()?;
        let is_vast = group_toml.contains("'vast'");
        let name = if is_vast { "vast" } else { "runpod" };
        Some(Self { name, port })
    }

    /// Returns the name of each machine that exists, and its price in dollars per hour.
    pub fn machines(self) -> Vec<(String, f64)> {
        let (path, list, name, price) = match self.name {
            "vast" => ("api/v1/instances/", "instances", "label", "dph_total"),
            _ => ("v2/pods", "pods", "name", "cost"),
        };
        let url = format!("http://127.0.0.1:{}/{path}", self.port);
        let mut curl = Command::new("curl");
        curl.args(["-s", "--noproxy", "*", "--oauth2-bearer", ACCOUNT_KEY, &url]);
        let reply: Value = serde_json::from_slice(&curl.output().unwrap().stdout).unwrap();
        let rows = reply[list].as_array().unwrap().iter();
        rows.map(|row| {
            (
                row[name].as_str().unwrap().into(),
                row[price].as_f64().unwrap(),
            )
        })
        .collect()
    }
}

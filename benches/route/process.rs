//! Runs a server under test as a child process, and reads its CPU time and memory from `/proc`.

use std::{
    env,
    fs::{self, File},
    net::SocketAddr,
    path::Path,
    process::{Child, Command},
};

/// Linux reports CPU time in ticks of a hundredth of a second.
const TICKS_PER_SECOND: f64 = 100.0;
/// The position of `utime` among the fields of `/proc/PID/stat` that follow the program's name.
/// `stime` comes next.
const UTIME_FIELD: usize = 11;

/// A running server, which is killed when this is dropped.
pub struct ServerProcess(Child);

impl ServerProcess {
    /// Starts this benchmark's own executable as the baseline server.
    pub fn baseline(address: SocketAddr, signer: &str, folder: &Path) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["baseline", &address.to_string(), signer]);
        Self::spawn(command, folder)
    }

    /// Starts a gateway as it ships: with a key check, the `balanced` policy, metrics, and a log
    /// line for each call. The benchmark uses no ticket, so a short `ticket_hold` frees their slots
    /// soon. A long `report_timeout` keeps silent workers in service.
    pub fn usher(address: SocketAddr, discover_models: bool, folder: &Path) -> Self {
        let config = format!(
            "listen = '{address}'\n\
             admin_listen = '127.0.0.1:0'\n\
             [[keys]]\n\
             name = 'app'\n\
             secret = 'key'\n\
             [[endpoints]]\n\
             name = 'llm'\n\
             join_token = 'token'\n\
             discover_models = {discover_models}\n\
             ticket_hold = '1s'\n\
             report_timeout = '5m'"
        );
        fs::write(folder.join("usher.toml"), config).unwrap();
        let executable = env::var_os("USHER").unwrap_or(env!("CARGO_BIN_EXE_usher").into());
        let mut command = Command::new(std::path::absolute(executable).unwrap());
        command.arg("serve");
        Self::spawn(command, folder)
    }

    fn spawn(mut command: Command, folder: &Path) -> Self {
        let log = File::create(folder.join("log")).unwrap();
        Self(command.current_dir(folder).stderr(log).spawn().unwrap())
    }

    /// Returns the user and system time of all threads so far.
    pub fn cpu_seconds(&self) -> f64 {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.0.id())).unwrap();
        let after_name = stat.rsplit(") ").next().unwrap();
        let user_and_system = after_name.split(' ').skip(UTIME_FIELD).take(2);
        let ticks: f64 = user_and_system
            .map(|ticks| ticks.parse::<f64>().unwrap())
            .sum();
        ticks / TICKS_PER_SECOND
    }

    pub fn resident_megabytes(&self) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap();
        let value = status
            .lines()
            .find_map(|line| line.strip_prefix("VmRSS:"))
            .unwrap();
        let kibibytes: f64 = value.trim().trim_end_matches(" kB").parse().unwrap();
        kibibytes * 1024.0 / 1e6
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

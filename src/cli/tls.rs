//! The `--tls-cert` and `--tls-key` flags, which `usher serve` and `usher worker` share.

use std::path::PathBuf;

use crate::config::CertificateFiles;

#[derive(clap::Args)]
pub struct CertificateArgs {
    /// Serve TLS with the certificate chain in this PEM file, which is read again when it changes
    #[arg(
        long,
        env = "USHER_TLS_CERT",
        requires = "tls_key",
        value_name = "FILE"
    )]
    tls_cert: Option<PathBuf>,
    /// The private key of --tls-cert
    #[arg(
        long,
        env = "USHER_TLS_KEY",
        requires = "tls_cert",
        value_name = "FILE"
    )]
    tls_key: Option<PathBuf>,
}

impl CertificateArgs {
    /// Returns the two files, or `None` if the flags were not given.
    pub fn files(&self) -> Option<CertificateFiles> {
        Some(CertificateFiles {
            cert: self.tls_cert.clone()?,
            key: self.tls_key.clone()?,
        })
    }
}

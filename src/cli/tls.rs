//! The flags with which a server gets a certificate.

use std::path::PathBuf;

use crate::config::CertificateFiles;

#[derive(clap::Args)]
pub struct CertificateArgs {
    /// Speak TLS with this certificate chain, in PEM. It is read again when it changes
    #[arg(
        long,
        env = "USHER_TLS_CERT",
        requires = "tls_key",
        value_name = "FILE"
    )]
    tls_cert: Option<PathBuf>,
    /// Its private key
    #[arg(
        long,
        env = "USHER_TLS_KEY",
        requires = "tls_cert",
        value_name = "FILE"
    )]
    tls_key: Option<PathBuf>,
}

impl CertificateArgs {
    pub fn files(&self) -> Option<CertificateFiles> {
        Some(CertificateFiles {
            cert: self.tls_cert.clone()?,
            key: self.tls_key.clone()?,
        })
    }
}

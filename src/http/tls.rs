//! TLS settings: a server's certificate, which can be replaced while it serves, and the certificate
//! authorities that clients trust.

use std::{fs::File, io::Read, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, ensure};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};
use rustls_platform_verifier::Verifier;
use tokio::{net::TcpStream, sync::watch};
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use crate::config::CertificateFiles;

/// How often a certificate's files are read again, to notice a renewal.
const RELOAD_INTERVAL: Duration = Duration::from_secs(2);
/// The largest PEM file that is read. It is several times a system's whole bundle of roots.
const MAX_PEM_BYTES: u64 = 4 << 20;

/// A server's current certificate and key. Clones share them. The default has none yet.
#[derive(Clone, Default)]
pub struct Certificate(watch::Sender<Option<TlsAcceptor>>);

impl Certificate {
    /// Uses this PEM chain and key for new connections. Open connections are not affected.
    pub fn replace(&self, chain: &[u8], key: &[u8]) -> anyhow::Result<()> {
        let provider = Arc::new(default_provider());
        let chain = certificates(chain)?;
        let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| {
            anyhow!(
                "there is no private key in PEM; if it has a password, `openssl pkey` takes that \
                 off"
            )
        })?;
        let pair = CertifiedKey::from_der(chain, key, &provider).map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => {
                anyhow!("the key is not that of the first certificate")
            }
            other => anyhow!("{other}"),
        })?;
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(pair)));
        config.alpn_protocols = vec![b"http/1.1".into()];
        self.0.send_replace(Some(Arc::new(config).into()));
        Ok(())
    }

    /// Loads a certificate from `files`, and loads it again whenever they change, for as long as
    /// the certificate is in use.
    pub fn from_watched_files(files: &CertificateFiles) -> anyhow::Result<Self> {
        let certificate = Self::default();
        let mut watcher = FileWatcher {
            certificate: certificate.clone(),
            files: files.clone(),
            loaded: None,
        };
        watcher.load_if_changed()?;
        tokio::spawn(watcher.run());
        Ok(certificate)
    }

    /// Runs the server's side of a handshake, and returns `None` if that fails. It first waits for
    /// a certificate, since a sidecar's may still be on its way from the gateway.
    pub(super) async fn accept(&self, stream: TcpStream) -> Option<TlsStream<TcpStream>> {
        let mut current = self.0.subscribe();
        let acceptor = current.wait_for(Option::is_some).await.ok()?.clone()?;
        acceptor.accept(stream).await.ok()
    }
}

/// Keeps a [`Certificate`] in step with its files.
struct FileWatcher {
    certificate: Certificate,
    files: CertificateFiles,
    /// The contents of the files when they were last loaded without an error.
    loaded: Option<PemPair>,
}

#[derive(PartialEq)]
struct PemPair {
    chain: Vec<u8>,
    key: Vec<u8>,
}

impl FileWatcher {
    /// Polls the files until this watcher holds the last clone of the certificate.
    async fn run(mut self) {
        let mut last_warning = String::new();
        while self.certificate.0.sender_count() > 1 {
            tokio::time::sleep(RELOAD_INTERVAL).await;
            match self.load_if_changed() {
                Ok(true) => {
                    let path = self.files.cert.display();
                    tracing::info!("serving the new certificate in {path}");
                }
                Ok(false) => {}
                // An error may pass: a renewal writes two files, and can be seen between them.
                Err(error) => {
                    let warning = format!("{error:#}");
                    if warning != last_warning {
                        tracing::warn!("{warning}; keeping the certificate in use");
                        last_warning = warning;
                    }
                }
            }
        }
    }

    /// Replaces the certificate if the files have changed, and returns whether they had.
    fn load_if_changed(&mut self) -> anyhow::Result<bool> {
        let CertificateFiles { cert, key } = &self.files;
        let contents = PemPair {
            chain: read_pem(cert)?,
            key: read_pem(key)?,
        };
        if self.loaded.as_ref() == Some(&contents) {
            return Ok(false);
        }
        self.certificate
            .replace(&contents.chain, &contents.key)
            .with_context(|| format!("cannot use {} with {}", cert.display(), key.display()))?;
        self.loaded = Some(contents);
        Ok(true)
    }
}

/// Makes the settings for a client that trusts the system's authorities and `extra_authorities`.
pub(super) fn client_config(
    extra_authorities: Vec<CertificateDer<'static>>,
) -> anyhow::Result<ClientConfig> {
    let provider = Arc::new(default_provider());
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?;
    let builder = match Verifier::new_with_extra_roots(extra_authorities.clone(), provider) {
        // rustls calls any verifier but its own dangerous. This one uses the system's roots.
        Ok(verifier) => builder
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier)),
        // A machine without root certificates must still get a client, if only for plain HTTP.
        Err(_) => {
            let mut roots = RootCertStore::empty();
            for authority in extra_authorities {
                roots.add(authority)?;
            }
            builder.with_root_certificates(roots)
        }
    };
    let mut config = builder.with_no_client_auth();
    config.alpn_protocols = vec![b"http/1.1".into()];
    Ok(config)
}

/// Parses every certificate in `pem`. There must be at least one.
pub fn certificates(pem: &[u8]) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> = CertificateDer::pem_slice_iter(pem)
        .collect::<Result<_, _>>()
        .context("its PEM is damaged")?;
    ensure!(
        !found.is_empty(),
        "there is no certificate in PEM, which starts with -----BEGIN CERTIFICATE-----"
    );
    Ok(found)
}

/// Reads a PEM file, and returns it as UTF-8 even if an editor saved it as UTF-16.
pub fn read_pem(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_PEM_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        bytes.len() as u64 <= MAX_PEM_BYTES,
        "{} is larger than the limit of 4 MiB; is it a PEM file?",
        path.display()
    );
    Ok(crate::config::decode(&bytes).into_bytes())
}

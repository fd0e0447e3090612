//! A server's certificate, which can be replaced while it serves, and the authorities that clients trust.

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

const LOOK_EVERY: Duration = Duration::from_secs(2);
/// Several times a system's whole bundle of roots.
const MAX_PEM: u64 = 4 << 20;

/// Clones stand for the same one.
#[derive(Clone, Default)]
pub struct Certificate(watch::Sender<Option<TlsAcceptor>>);

impl Certificate {
    /// Connections that are open keep the one that they have.
    pub fn replace(&self, chain: &[u8], key: &[u8]) -> anyhow::Result<()> {
        let (provider, chain) = (Arc::new(default_provider()), certificates(chain)?);
        let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| {
            anyhow!("there is no private key in PEM; if it has a password, `openssl pkey` takes that off")
        })?;
        let pair = CertifiedKey::from_der(chain, key, &provider).map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => {
                anyhow!("the key is not that of the first certificate")
            }
            other => anyhow!("{other}"),
        })?;
        let builder =
            ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let mut config = builder
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(pair)));
        config.alpn_protocols = vec![b"http/1.1".into()];
        self.0.send_replace(Some(Arc::new(config).into()));
        Ok(())
    }

    /// Reads the files now, and again whenever they change, for as long as the certificate is in use.
    pub fn following(files: &CertificateFiles) -> anyhow::Result<Self> {
        let (certificate, mut last) = (Self::default(), Contents::default());
        certificate.load(files, &mut last)?;
        let (own, files) = (certificate.clone(), files.clone());
        tokio::spawn(async move {
            let mut complaint = String::new();
            while own.0.sender_count() > 1 {
                tokio::time::sleep(LOOK_EVERY).await;
                match own
                    .load(&files, &mut last)
                    .map_err(|error| format!("{error:#}"))
                {
                    Ok(true) => {
                        tracing::info!("serving the new certificate in {}", files.cert.display())
                    }
                    // A renewal writes two files, and may be seen between them.
                    Err(why) if why != complaint => {
                        tracing::warn!("{why}; keeping the certificate in use");
                        complaint = why;
                    }
                    Ok(false) | Err(_) => {}
                }
            }
        });
        Ok(certificate)
    }

    /// A sidecar's may still be on its way from the gateway, and is waited for.
    pub(super) async fn accept(&self, stream: TcpStream) -> Option<TlsStream<TcpStream>> {
        let acceptor = self
            .0
            .subscribe()
            .wait_for(Option::is_some)
            .await
            .ok()?
            .clone()?;
        acceptor.accept(stream).await.ok()
    }

    /// Returns whether the files had changed.
    fn load(
        &self,
        CertificateFiles { cert, key }: &CertificateFiles,
        last: &mut Contents,
    ) -> anyhow::Result<bool> {
        let contents = Some((read_pem(cert)?, read_pem(key)?));
        let Some((chain, private)) = contents.as_ref().filter(|_| contents != *last) else {
            return Ok(false);
        };
        self.replace(chain, private)
            .with_context(|| format!("cannot use {} with {}", cert.display(), key.display()))?;
        *last = contents;
        Ok(true)
    }
}

type Contents = Option<(Vec<u8>, Vec<u8>)>;

/// Trusts the system's authorities, and `more`.
pub(super) fn client_config(more: Vec<CertificateDer<'static>>) -> anyhow::Result<ClientConfig> {
    let provider = Arc::new(default_provider());
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?;
    let builder = match Verifier::new_with_extra_roots(more.clone(), provider) {
        Ok(verifier) => builder
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier)),
        // A machine without root certificates can still speak plain HTTP.
        Err(_) => {
            let mut roots = RootCertStore::empty();
            more.into_iter()
                .try_for_each(|authority| roots.add(authority))?;
            builder.with_root_certificates(roots)
        }
    };
    let mut config = builder.with_no_client_auth();
    config.alpn_protocols = vec![b"http/1.1".into()];
    Ok(config)
}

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

pub fn read_pem(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_PEM + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        bytes.len() as u64 <= MAX_PEM,
        "{} is larger than the limit of 4 MiB; is it a PEM file?",
        path.display()
    );
    Ok(crate::config::decode(&bytes).into_bytes())
}

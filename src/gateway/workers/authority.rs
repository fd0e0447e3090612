//! The gateway's private certificate authority, which gives TLS certificates to sidecars that have
//! none of their own.

use std::{
    net::IpAddr,
    time::{Duration, SystemTime},
};

use base64::{Engine as _, engine::general_purpose::STANDARD};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, PublicKeyData, SerialNumber, SignatureAlgorithm,
};
use tokio::{net::lookup_host, time::timeout};

use crate::{
    protocol::{
        base_url::BaseUrl,
        error::{ApiError, Cause},
    },
    store::Store,
};

const DAY: Duration = Duration::from_secs(24 * 3600);
/// How long a sidecar's certificate is valid. This is short because nothing can revoke one, and
/// sidecars renew theirs daily.
const VALID_DAYS: u32 = 7;
/// The time limit for resolving a sidecar's host name, which its join has to wait for.
const LOOKUP_TIMEOUT: Duration = Duration::from_millis(1500);
/// The length of an uncompressed P-256 point: a tag byte and two coordinates of 32 bytes.
const P256_POINT_BYTES: usize = 65;

/// Signs sidecars' certificates.
pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    /// The authority's own certificate. It is made anew at each start, and only its key is stored,
    /// since a certificate with the same key and name verifies the same sidecars.
    pub pem: String,
}

impl Authority {
    /// Makes the authority from the key in the store (the database). If the store has none, this
    /// generates and saves one.
    pub async fn load(store: &Store) -> anyhow::Result<Self> {
        let generate = || Ok(KeyPair::generate()?.serialize_der());
        Self::new(KeyPair::try_from(
            store.get_or_create_secret("authority", generate).await?,
        )?)
    }

    fn new(key: KeyPair) -> anyhow::Result<Self> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "usher");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(Self {
            pem: params.self_signed(&key)?.pem(),
            issuer: Issuer::new(params, key),
        })
    }

    /// Returns a certificate in PEM for the host of `url` and a P-256 public key in base64.
    ///
    /// Clients trust this authority, so the host has to resolve to the address of the `caller`.
    /// Otherwise the holder of a join token could get a certificate for any name.
    pub(super) async fn certify(
        &self,
        public_key: &str,
        url: &BaseUrl,
        caller: IpAddr,
    ) -> Result<String, ApiError> {
        let key = match STANDARD.decode(public_key) {
            Ok(point) if point.len() == P256_POINT_BYTES => P256PublicKey(point),
            _ => {
                let message = "the public key is not a P-256 point in base64";
                return Err(Cause::InvalidRequest.because(message));
            }
        };
        let host = url.host().unwrap_or_default();
        let Ok(Ok(mut addresses)) = timeout(LOOKUP_TIMEOUT, lookup_host((&*host, 0))).await else {
            return Err(Cause::WorkerFailed.because(format!("the gateway cannot look up {host}")));
        };
        if !addresses.any(|address| is_same_machine(address.ip(), caller)) {
            return Err(Cause::AddressNotAllowed.because(format!(
                "the gateway certifies only the address that a sidecar calls from, which is \
                 {caller} and not {host}; correct --advertise, or use --tls-cert"
            )));
        }
        self.sign(&host, &key, SystemTime::now()).map_err(|error| {
            Cause::InvalidRequest.because(format!("{host} cannot be certified: {error}"))
        })
    }

    fn sign(
        &self,
        host: &str,
        key: &P256PublicKey,
        now: SystemTime,
    ) -> Result<String, rcgen::Error> {
        let mut params = CertificateParams::new([host.to_owned()])?;
        params
            .distinguished_name
            .push(DnType::CommonName, "usher worker");
        params.serial_number = Some(SerialNumber::from(rand::random::<u64>()));
        // The certificate is valid from yesterday, for clients whose clocks are behind.
        params.not_before = (now - DAY).into();
        params.not_after = (now + VALID_DAYS * DAY).into();
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // From 3.13 on, Python refuses a certificate without this extension.
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(key, &self.issuer)?.pem())
    }
}

fn is_same_machine(a: IpAddr, b: IpAddr) -> bool {
    let a = a.to_canonical();
    let b = b.to_canonical();
    a == b || (a.is_loopback() && b.is_loopback())
}

/// A sidecar's public key as an uncompressed point, in the form that rcgen can certify.
struct P256PublicKey(Vec<u8>);

impl PublicKeyData for P256PublicKey {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &PKCS_ECDSA_P256_SHA256
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_sidecar_is_certified_only_for_the_address_that_it_calls_from() {
        let authority = Authority::new(KeyPair::generate().unwrap()).unwrap();
        let sidecar_key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).unwrap();
        let public_key = STANDARD.encode(sidecar_key.public_key_raw());
        let refusal = async |url: &str, caller: &str| {
            let url = url.parse().unwrap();
            let result = authority
                .certify(&public_key, &url, caller.parse().unwrap())
                .await;
            result.err().map(|error| error.cause)
        };
        let not_allowed = Some(Cause::AddressNotAllowed);
        assert_eq!(
            refusal("https://10.0.0.5:9001", "::ffff:10.0.0.5").await,
            None
        );
        assert_eq!(
            refusal("https://10.0.0.6:9001", "10.0.0.5").await,
            not_allowed
        );
        assert_eq!(
            refusal("https://10.0.0.6:9001", "127.0.0.1").await,
            not_allowed
        );
    }
}

//! The private certificate authority, which vouches for sidecars that have no certificate of their own.

use std::{
    net::IpAddr,
    time::{Duration, SystemTime},
};

use base64::{Engine as _, engine::general_purpose::STANDARD};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, PublicKeyData, SerialNumber, SignatureAlgorithm,
};

use crate::{
    protocol::{
        base_url::BaseUrl,
        error::{ApiError, Cause},
    },
    store::Store,
};

const DAY: Duration = Duration::from_secs(24 * 3600);
/// A sidecar renews it daily. It is short because nothing can revoke it.
const VALID_DAYS: u32 = 7;
const LOOKUP_TIMEOUT: Duration = Duration::from_millis(1500);

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    /// Its certificate. Only the key is stored: any certificate made from it verifies the same workers.
    pub pem: String,
}

impl Authority {
    pub async fn load(store: &Store) -> anyhow::Result<Self> {
        let key = KeyPair::try_from(
            store
                .secret("authority", || Ok(KeyPair::generate()?.serialize_der()))
                .await?,
        )?;
        let mut own = CertificateParams::default();
        own.distinguished_name.push(DnType::CommonName, "usher");
        own.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        own.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(Self {
            pem: own.self_signed(&key)?.pem(),
            issuer: Issuer::new(own, key),
        })
    }

    /// Clients trust this authority, so a join token gets a certificate only for the address that it is used from.
    pub async fn certify(
        &self,
        public_key: &str,
        url: &BaseUrl,
        caller: IpAddr,
    ) -> Result<String, ApiError> {
        let key = STANDARD
            .decode(public_key)
            .ok()
            .filter(|point| point.len() == 65)
            .map(Point);
        let key = key.ok_or_else(|| {
            Cause::InvalidRequest.because("the public key is not a P-256 point in base64")
        })?;
        let host = url.host().unwrap_or_default();
        let found =
            tokio::time::timeout(LOOKUP_TIMEOUT, tokio::net::lookup_host((&*host, 0))).await;
        let found = found.ok().and_then(Result::ok);
        let mut found = found.ok_or_else(|| {
            Cause::WorkerFailed.because(format!("the gateway cannot look up {host}"))
        })?;
        if !found.any(|address| is_same_machine(address.ip(), caller)) {
            return Err(Cause::AddressNotAllowed.because(format!(
                "the gateway certifies only the address that a sidecar calls from, which is {caller} and not {host}; \
                 correct --advertise, or use --tls-cert"
            )));
        }
        self.sign(&host, &key, SystemTime::now()).map_err(|why| {
            Cause::InvalidRequest.because(format!("{host} cannot be certified: {why}"))
        })
    }

    fn sign(&self, host: &str, key: &Point, now: SystemTime) -> Result<String, rcgen::Error> {
        let mut leaf = CertificateParams::new([host.to_owned()])?;
        leaf.distinguished_name
            .push(DnType::CommonName, "usher worker");
        leaf.serial_number = Some(SerialNumber::from(rand::random::<u64>()));
        // From yesterday, for clients whose clocks are behind.
        (leaf.not_before, leaf.not_after) = ((now - DAY).into(), (now + VALID_DAYS * DAY).into());
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python refuses a certificate without it from 3.13 on.
        leaf.use_authority_key_identifier_extension = true;
        Ok(leaf.signed_by(key, &self.issuer)?.pem())
    }
}

fn is_same_machine(one: IpAddr, other: IpAddr) -> bool {
    let [one, other] = [one, other].map(|ip| ip.to_canonical());
    one == other || one.is_loopback() && other.is_loopback()
}

struct Point(Vec<u8>);

impl PublicKeyData for Point {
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
        let authority = Authority::load(&Store::in_memory().await.unwrap())
            .await
            .unwrap();
        let key = STANDARD.encode(
            KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)
                .unwrap()
                .public_key_raw(),
        );
        let asks = async |url: &str, caller: &str| {
            authority
                .certify(&key, &url.parse().unwrap(), caller.parse().unwrap())
                .await
                .map(drop)
                .map_err(|error| error.cause)
        };
        assert_eq!(
            asks("https://10.0.0.5:9001", "::ffff:10.0.0.5").await,
            Ok(())
        );
        assert_eq!(
            asks("https://10.0.0.6:9001", "10.0.0.5").await,
            Err(Cause::AddressNotAllowed)
        );
        assert_eq!(
            asks("https://10.0.0.6:9001", "127.0.0.1").await,
            Err(Cause::AddressNotAllowed)
        );
    }
}

//! TLS on gateways and sidecars.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use reqwest::{Certificate, Client};
use tempfile::TempDir;

use crate::support::*;

/// Writes `ca.pem`, and `cert.pem` and `key.pem` for this host. Returns the first.
fn issue(folder: &TempDir, host: &str) -> String {
    let mut own = CertificateParams::default();
    own.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    own.distinguished_name
        .push(rcgen::DnType::CommonName, "test authority");
    let (authority, key) = (
        CertifiedIssuer::self_signed(own, KeyPair::generate().unwrap()).unwrap(),
        KeyPair::generate().unwrap(),
    );
    let leaf = CertificateParams::new([host.to_owned()])
        .unwrap()
        .signed_by(&key, &authority)
        .unwrap();
    for (name, pem) in [
        ("ca.pem", authority.pem()),
        ("cert.pem", leaf.pem()),
        ("key.pem", key.serialize_pem()),
    ] {
        // As Notepad saves it.
        std::fs::write(
            folder.path().join(name),
            format!("\u{feff}{}", pem.replace('\n', "\r\n")),
        )
        .unwrap();
    }
    authority.pem()
}

fn trusting(authority: &str) -> Client {
    let roots = [Certificate::from_pem(authority.as_bytes()).unwrap()];
    Client::builder()
        .no_proxy()
        .pool_max_idle_per_host(0)
        .tls_certs_only(roots)
        .build()
        .unwrap()
}

/// With the folder of its certificate, and its authority.
async fn gateway_with_tls() -> (Gateway, TempDir, String) {
    let (folder, listen) = (tempfile::tempdir().unwrap(), own_address());
    let authority = issue(&folder, &listen.ip().to_string());
    let tls = format!(
        "[tls]\ncert = '{0}/cert.pem'\nkey = '{0}/key.pem'",
        folder.path().display()
    );
    let gateway = Gateway::start_at(listen, &tls, "").await;
    (
        Gateway {
            url: format!("https://{listen}"),
            ..gateway
        },
        folder,
        authority,
    )
}

#[tokio::test]
async fn every_hop_speaks_tls_with_sidecars_certified_by_the_gateway() {
    let (engine, (gateway, folder, authority)) =
        (Engine::start("").await, gateway_with_tls().await);
    let trust = format!("--ca-cert {}/ca.pem", folder.path().display());
    let sidecars = ["--benchmark", "--relay"]
        .map(|flag| Sidecar::start(&gateway.url, &engine.url, &format!("--tls {trust} {flag}")));
    gateway.until_ready(2).await;
    assert!(
        gateway
            .workers("url")
            .await
            .iter()
            .all(|url| url.as_str().unwrap().starts_with("https://"))
    );

    let (_, stages) = load(&format!(
        "{} {trust} --requests 16 --concurrency 8 --max-tokens 8",
        gateway.as_target()
    ))
    .await;
    assert!(
        stages[0]["completed"] == 16 && stages[0]["workers"].as_array().unwrap().len() == 2,
        "{}",
        stages[0]
    );

    let workers_authority = trusting(&authority)
        .get(format!("{}/ca.pem", gateway.url))
        .send()
        .await
        .unwrap()
        .text()
        .await
        .unwrap();
    let direct = format!("{}/healthz", sidecars[0].url.replace("http:", "https:"));
    assert!(
        trusting(&workers_authority)
            .get(&direct)
            .send()
            .await
            .is_ok()
            && trusting(&authority).get(&direct).send().await.is_err()
    );
    for plain in [
        gateway.url.replace("https:", "http:") + "/route/",
        format!("{}/generate", sidecars[0].url),
    ] {
        assert_refused(HTTP.post(plain), 400, "use https://").await;
    }
    Sidecar::start(&gateway.url, &engine.url, "")
        .process
        .says("give that authority with --ca-cert")
        .await;
}

#[tokio::test]
async fn a_new_certificate_is_served_without_a_restart_and_a_broken_one_is_not() {
    let (gateway, folder, first) = gateway_with_tls().await;
    let accepts = async |authority| {
        trusting(authority)
            .get(format!("{}/healthz", gateway.url))
            .send()
            .await
            .is_ok()
    };
    std::fs::write(
        folder.path().join("key.pem"),
        KeyPair::generate().unwrap().serialize_pem(),
    )
    .unwrap();
    gateway
        .process
        .says("the key is not that of the first certificate; keeping the certificate in use")
        .await;
    assert!(accepts(&first).await);

    let second = issue(
        &folder,
        gateway.url["https://".len()..].split(':').next().unwrap(),
    );
    eventually("the new one is served", async || accepts(&second).await).await;
    assert!(!accepts(&first).await);
}

#[tokio::test]
async fn a_sidecar_may_bring_its_own_certificate_and_a_wrong_file_is_named() {
    let (folder, listen, engine) = (
        tempfile::tempdir().unwrap(),
        own_address(),
        Engine::start("").await,
    );
    let (authority, at) = (
        issue(&folder, &listen.ip().to_string()),
        folder.path().display(),
    );
    let (gateway, admin) = (own_address(), own_address());
    let secrets = format!("--endpoint llm --join-token {JOIN_TOKEN}");
    let process = Process::start(&format!(
        "serve --listen {gateway} --admin-listen {admin} --api-key {KEY} {secrets} --ca-cert {at}/ca.pem"
    ));
    let gateway = Gateway {
        process,
        url: format!("http://{gateway}"),
        admin: format!("http://{admin}"),
    };
    let sidecar = |cert, key| {
        let place = format!(
            "--gateway {} --listen {listen} --engine {}",
            gateway.url, engine.url
        );
        Process::start(&format!(
            "worker {place} {secrets} --tls-cert {at}/{cert} --tls-key {at}/{key}"
        ))
    };
    sidecar("key.pem", "cert.pem")
        .fails_with("there is no certificate in PEM")
        .await;
    sidecar("cert.pem", "absent.pem")
        .fails_with("cannot read")
        .await;

    let sidecar = sidecar("cert.pem", "key.pem");
    sidecar.says("in the pool and ready").await;
    let ticket = gateway.ticket().await;
    let request =
        trusting(&authority).post(format!("{}/generate", ticket["url"].as_str().unwrap()));
    assert_eq!(
        status_of(
            request
                .bearer_auth(ticket["signature"].as_str().unwrap())
                .json(&tgi(2))
        )
        .await,
        200
    );
}

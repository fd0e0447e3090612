//! Tests of TLS on gateways and sidecars.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use reqwest::{Certificate, Client};
use tempfile::TempDir;

use crate::support::*;

/// Makes a new certificate authority and a certificate for `host`, and writes `ca.pem`, `cert.pem`
/// and `key.pem`. Returns the authority's certificate in PEM.
pub fn write_certificates(folder: &TempDir, host: &str) -> String {
    let mut authority_params = CertificateParams::default();
    authority_params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority_params
        .distinguished_name
        .push(rcgen::DnType::CommonName, "test authority");
    let authority =
        CertifiedIssuer::self_signed(authority_params, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let leaf = CertificateParams::new([host.to_owned()])
        .unwrap()
        .signed_by(&key, &authority)
        .unwrap();
    for (name, pem) in [
        ("ca.pem", authority.pem()),
        ("cert.pem", leaf.pem()),
        ("key.pem", key.serialize_pem()),
    ] {
        // The files get a byte order mark and CRLF line ends, as Windows Notepad saves them.
        std::fs::write(
            folder.path().join(name),
            format!("\u{feff}{}", pem.replace('\n', "\r\n")),
        )
        .unwrap();
    }
    authority.pem()
}

/// Returns a client that trusts only this certificate authority, which is given in PEM.
fn client_trusting(authority: &str) -> Client {
    let roots = [Certificate::from_pem(authority.as_bytes()).unwrap()];
    Client::builder()
        .no_proxy()
        .pool_max_idle_per_host(0)
        .tls_certs_only(roots)
        .build()
        .unwrap()
}

/// Starts a gateway that serves TLS. Returns it with the folder that holds its certificate, and the
/// PEM of the authority that signed the certificate.
async fn gateway_with_tls() -> (Gateway, TempDir, String) {
    let folder = tempfile::tempdir().unwrap();
    let listen = unique_address();
    let authority = write_certificates(&folder, &listen.ip().to_string());
    let tls = format!(
        "[tls]\ncert = '{0}/cert.pem'\nkey = '{0}/key.pem'",
        folder.path().display()
    );
    let mut gateway = Gateway::start_at(listen, &tls, "").await;
    gateway.url = format!("https://{listen}");
    (gateway, folder, authority)
}

#[tokio::test]
async fn every_hop_speaks_tls_with_sidecars_certified_by_the_gateway() {
    let engine = Engine::start("").await;
    let (gateway, folder, authority) = gateway_with_tls().await;
    let ca_flag = format!("--ca-cert {}/ca.pem", folder.path().display());
    // Clients call the first sidecar directly, and the second through the gateway. `--benchmark`
    // makes the first also run its own short load test, with TLS on.
    let sidecars = ["--benchmark", "--relay"].map(|flag| {
        Sidecar::start(
            &gateway.url,
            &engine.url,
            &format!("--tls {ca_flag} {flag}"),
        )
    });
    gateway.wait_for_ready(2).await;
    assert!(
        gateway
            .worker_fields("url")
            .await
            .iter()
            .all(|url| url.as_str().unwrap().starts_with("https://"))
    );

    let (_, stages) = run_load(&format!(
        "{} {ca_flag} --requests 16 --concurrency 8 --max-tokens 8",
        gateway.load_flags()
    ))
    .await;
    assert!(
        stages[0]["completed"] == 16 && stages[0]["workers"].as_array().unwrap().len() == 2,
        "{}",
        stages[0]
    );

    // The gateway signs its sidecars' certificates with an authority of its own, which it
    // publishes.
    let workers_authority = client_trusting(&authority)
        .get(format!("{}/ca.pem", gateway.url))
        .send()
        .await
        .unwrap()
        .text()
        .await
        .unwrap();
    // The fixture's `Sidecar::url` starts with `http:` even under `--tls`.
    let sidecar_health_url = format!("{}/healthz", sidecars[0].url.replace("http:", "https:"));
    assert!(
        client_trusting(&workers_authority)
            .get(&sidecar_health_url)
            .send()
            .await
            .is_ok()
            && client_trusting(&authority)
                .get(&sidecar_health_url)
                .send()
                .await
                .is_err()
    );
    for plain_http_url in [
        gateway.url.replace("https:", "http:") + "/route/",
        format!("{}/generate", sidecars[0].url),
    ] {
        assert_refused(HTTP.post(plain_http_url), 400, "use https://").await;
    }
    Sidecar::start(&gateway.url, &engine.url, "")
        .process
        .wait_for_output("give that authority with --ca-cert")
        .await;
}

#[tokio::test]
async fn a_new_certificate_is_served_without_a_restart_and_a_broken_one_is_not() {
    let (gateway, folder, first_authority) = gateway_with_tls().await;
    let accepts = async |authority| {
        client_trusting(authority)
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
        .wait_for_output(
            "the key is not that of the first certificate; keeping the certificate in use",
        )
        .await;
    assert!(accepts(&first_authority).await);

    let second_authority = write_certificates(
        &folder,
        gateway.url["https://".len()..].split(':').next().unwrap(),
    );
    eventually("the new certificate is served", async || {
        accepts(&second_authority).await
    })
    .await;
    assert!(!accepts(&first_authority).await);
}

#[tokio::test]
async fn a_sidecar_may_bring_its_own_certificate_and_a_wrong_file_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let listen = unique_address();
    let engine = Engine::start("").await;
    let authority = write_certificates(&folder, &listen.ip().to_string());
    let folder_path = folder.path().display();
    let gateway_address = unique_address();
    let admin = unique_address();
    let join_flags = format!("--endpoint llm --join-token {JOIN_TOKEN}");
    let process = Process::start(&format!(
        "serve --listen {gateway_address} --admin-listen {admin} \
         --api-key {API_KEY} {join_flags} --ca-cert {folder_path}/ca.pem"
    ));
    let gateway = Gateway {
        process,
        url: format!("http://{gateway_address}"),
        admin_url: format!("http://{admin}"),
    };
    let start_sidecar = |cert, key| {
        let address_flags = format!(
            "--gateway {} --listen {listen} --engine {}",
            gateway.url, engine.url
        );
        Process::start(&format!(
            "worker {address_flags} {join_flags} --tls-cert {folder_path}/{cert} \
             --tls-key {folder_path}/{key}"
        ))
    };
    start_sidecar("key.pem", "cert.pem")
        .assert_fails_with("there is no certificate in PEM")
        .await;
    start_sidecar("cert.pem", "absent.pem")
        .assert_fails_with("cannot read")
        .await;

    let sidecar = start_sidecar("cert.pem", "key.pem");
    sidecar.wait_for_output("in the pool and ready").await;
    let ticket = gateway.ticket().await;
    let request =
        client_trusting(&authority).post(format!("{}/generate", ticket["url"].as_str().unwrap()));
    assert_eq!(
        status_of(
            request
                .bearer_auth(ticket["signature"].as_str().unwrap())
                .json(&tgi_body(2))
        )
        .await,
        200
    );
}

//! A TCP forwarder that a test can pause, for example to delay a sidecar's reports to its gateway.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy},
    net::{TcpListener, TcpStream},
    sync::watch,
};

/// Most bytes that one read takes from a client.
const BUFFER_BYTES: usize = 64 * 1024;

/// Forwards each connection to one server. While it is paused, it holds back what clients send,
/// and loses none of it. What the server sends always passes.
pub struct TcpForwarder {
    /// The URL that clients use in place of the server's.
    pub url: String,
    paused: watch::Sender<bool>,
}

impl TcpForwarder {
    pub async fn start(server_url: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let server_address = server_url.replace("http://", "");
        let (paused, paused_receiver) = watch::channel(false);
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let server = TcpStream::connect(&server_address).await.unwrap();
                tokio::spawn(forward(client, server, paused_receiver.clone()));
            }
        });
        Self { url, paused }
    }

    pub fn pause(&self) {
        self.paused.send_replace(true);
    }

    pub fn resume(&self) {
        self.paused.send_replace(false);
    }
}

/// Copies bytes both ways until either side closes its connection.
async fn forward(mut client: TcpStream, mut server: TcpStream, mut paused: watch::Receiver<bool>) {
    let (mut from_client, mut to_client) = client.split();
    let (mut from_server, mut to_server) = server.split();
    let client_to_server = async {
        let mut buffer = vec![0; BUFFER_BYTES];
        while let Ok(length @ 1..) = from_client.read(&mut buffer).await {
            // The wait fails when the test has dropped the forwarder while it was paused.
            if paused.wait_for(|paused| !paused).await.is_err() {
                return;
            }
            if to_server.write_all(&buffer[..length]).await.is_err() {
                return;
            }
        }
    };
    tokio::select! {
        () = client_to_server => {}
        _ = copy(&mut from_server, &mut to_client) => {}
    }
}

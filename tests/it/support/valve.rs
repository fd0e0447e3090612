//! A TCP relay that can hold back what its clients send.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy},
    net::{TcpListener, TcpStream},
    sync::watch,
};

pub struct Valve {
    pub url: String,
    open: watch::Sender<bool>,
}

impl Valve {
    pub async fn before(server: &str) -> Self {
        let (listener, server) = (
            TcpListener::bind("127.0.0.1:0").await.unwrap(),
            server.replace("http://", ""),
        );
        let valve = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            open: watch::Sender::new(true),
        };
        let open = valve.open.subscribe();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(carry(
                    client,
                    TcpStream::connect(&server).await.unwrap(),
                    open.clone(),
                ));
            }
        });
        valve
    }

    pub fn set_open(&self, open: bool) {
        self.open.send_replace(open);
    }
}

async fn carry(mut client: TcpStream, mut server: TcpStream, mut open: watch::Receiver<bool>) {
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), server.split());
    let forward = async {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from_client.read(&mut buffer).await
            && open.wait_for(|open| *open).await.is_ok()
            && to_server.write_all(&buffer[..length]).await.is_ok()
        {}
    };
    tokio::select! {
        () = forward => {}
        _ = copy(&mut from_server, &mut to_client) => {}
    }
}

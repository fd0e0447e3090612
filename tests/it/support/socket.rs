//! A client that writes HTTP by hand, for tests that leave a connection idle or a request
//! unfinished.

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    time::timeout,
};

use super::wait::TEST_TIMEOUT;

/// One connection to a gateway or a sidecar.
pub struct Socket(BufReader<TcpStream>);

impl Socket {
    pub async fn connect(url: &str) -> Self {
        let stream = TcpStream::connect(&url["http://".len()..]).await.unwrap();
        Self(BufReader::new(stream))
    }

    /// Sends the head of a request whose body has `length` bytes. `target` is a method and a path.
    pub async fn send_head(&mut self, target: &str, bearer: &str, length: usize) {
        let head = format!(
            "{target} HTTP/1.1\r\nhost: usher\r\nauthorization: Bearer {bearer}\r\n\
             content-length: {length}\r\n\r\n"
        );
        self.send(head.as_bytes()).await;
    }

    pub async fn send(&mut self, bytes: &[u8]) {
        self.0.write_all(bytes).await.unwrap();
    }

    /// Reads the head of a reply, and returns its status and the length of its body.
    pub async fn read_head(&mut self) -> (u16, usize) {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            let read = timeout(TEST_TIMEOUT, self.0.read_line(&mut head)).await;
            assert_ne!(read.unwrap().unwrap(), 0, "the server has hung up");
        }
        let length = (head.lines()).find_map(|line| line.strip_prefix("content-length: "));
        let status = head.split(' ').nth(1).unwrap().parse().unwrap();
        (status, length.map_or(0, |length| length.parse().unwrap()))
    }

    /// Makes a GET request, reads all of its reply, and returns the status.
    pub async fn get(&mut self, path: &str, bearer: &str) -> u16 {
        self.send_head(&format!("GET {path}"), bearer, 0).await;
        let (status, length) = self.read_head().await;
        self.0.read_exact(&mut vec![0; length]).await.unwrap();
        status
    }

    /// Waits until the server closes the connection, and checks that it has sent nothing more.
    pub async fn wait_until_closed(&mut self) {
        let read = timeout(TEST_TIMEOUT, self.0.read(&mut [0])).await.unwrap();
        assert_eq!(read.unwrap_or(0), 0);
    }
}

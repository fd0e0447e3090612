//! An OpenAI-style engine with known timing, for measuring the proxy and the load tester.
//!
//! Run it as `timed_engine ADDRESS [MILLISECONDS [in-steps]]`. A stream has 200 tokens, whatever
//! its `max_tokens`. The first comes after 100 ms, and then one comes every 10 ms, or every
//! MILLISECONDS. With `in-steps`, all streams get their tokens at the same instants, as from an
//! engine that batches. A request that is not streamed is answered at once. `GET /record` returns
//! the engine's own account: its requests and tokens so far, and the median timings of its finished
//! streams.
//!
//! The engine shares no code with usher. It does little but write to sockets, so that it leaves the
//! machine to the program that is measured. Each connection has a thread that reads its requests,
//! and one more thread writes the tokens of all streams.
#![allow(clippy::unwrap_used)]

use std::{
    collections::BTreeMap,
    env,
    io::{self, BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex, mpsc},
    thread,
    time::{Duration, Instant},
};

const OUTPUT_TOKENS: u32 = 200;
/// The prompt length that every reply claims.
const PROMPT_TOKENS: u32 = 64;
const FIRST_TOKEN_DELAY: Duration = Duration::from_millis(100);
const DEFAULT_TOKEN_INTERVAL: Duration = Duration::from_millis(10);
/// How long the writing thread sleeps between rounds. A shorter sleep would make tokens more
/// punctual, and take more CPU.
const WRITER_SLEEP: Duration = Duration::from_micros(500);

/// The reply to every request that is not streamed.
const COMPLETION: &str = concat!(
    r#"{"id":"t","object":"chat.completion","created":0,"model":"simulated","#,
    r#""choices":[{"index":0,"#,
    "\n",
    r#""message":{"role":"assistant","content":"A short answer."},"finish_reason":"stop"}],"#,
    "\n",
    r#""usage":{"prompt_tokens":64,"completion_tokens":4,"total_tokens":68}}"#,
);
const STREAM_HEAD: &str = "HTTP/1.1 200 OK\r\n\
                           content-type: text/event-stream\r\n\
                           transfer-encoding: chunked\r\n\r\n";

/// A streamed reply in progress.
struct Stream {
    socket: Arc<TcpStream>,
    requested_at: Instant,
    /// When the first token was written. Until then, it equals `requested_at`.
    first_token_at: Instant,
    tokens_written: u32,
    /// Dropping this with the stream lets the connection's thread read the next request.
    _done: mpsc::Sender<()>,
}

/// The engine's own account, served at `/record`.
#[derive(Default)]
struct Record {
    requests: u64,
    tokens: u64,
    /// The time to first token of each finished stream.
    ttft_ms: Vec<f64>,
    /// The mean time per further token of each finished stream.
    tpot_ms: Vec<f64>,
}

impl Record {
    /// Returns the reply to any GET. One body serves for `/record`, `/health` and `/v1/models`.
    fn json(&mut self) -> String {
        format!(
            "{{\"requests\":{},\"tokens\":{},\"ttft_ms\":{},\"tpot_ms\":{},\
             \"data\":[{{\"id\":\"simulated\"}}]}}",
            self.requests,
            self.tokens,
            median(&mut self.ttft_ms),
            median(&mut self.tpot_ms),
        )
    }
}

fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(0.0)
}

fn main() {
    let listener = TcpListener::bind(env::args().nth(1).unwrap()).unwrap();
    let token_interval = match env::args().nth(2) {
        Some(millis) => Duration::from_millis(millis.parse().unwrap()),
        None => DEFAULT_TOKEN_INTERVAL,
    };
    let record: &'static Mutex<Record> = Box::leak(Box::default());
    let writer = TokenWriter {
        token_interval,
        is_in_steps: env::args().any(|argument| argument == "in-steps"),
        started_at: Instant::now(),
        streams: BTreeMap::new(),
        next_stream_id: 0,
        record,
    };
    let (stream_sender, new_streams) = mpsc::channel();
    thread::spawn(move || writer.run(&new_streams));
    for socket in listener.incoming().flatten() {
        let stream_sender = stream_sender.clone();
        thread::spawn(move || serve_connection(Arc::new(socket), &stream_sender, record));
    }
}

/// Answers one connection's requests in turn, until the client closes it.
fn serve_connection(
    socket: Arc<TcpStream>,
    stream_sender: &mpsc::Sender<Stream>,
    record: &Mutex<Record>,
) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let mut reader = BufReader::new(&*socket);
    while let Some(request) = read_request(&mut reader)? {
        if !request.is_post {
            send_json(&socket, &record.lock().unwrap().json())?;
            continue;
        }
        record.lock().unwrap().requests += 1;
        if !asks_for_stream(&request.body) {
            send_json(&socket, COMPLETION)?;
            continue;
        }

        let requested_at = Instant::now();
        let (done_sender, done) = mpsc::channel();
        (&*socket).write_all(STREAM_HEAD.as_bytes())?;
        let stream = Stream {
            socket: socket.clone(),
            requested_at,
            first_token_at: requested_at,
            tokens_written: 0,
            _done: done_sender,
        };
        stream_sender.send(stream).unwrap();
        // Nothing is ever sent on this channel, so this waits until the stream is dropped.
        let _ = done.recv();
    }
    Ok(())
}

struct Request {
    is_post: bool,
    body: Vec<u8>,
}

/// Reads one HTTP/1.1 request, or returns `None` at the end of the connection.
fn read_request(reader: &mut impl BufRead) -> io::Result<Option<Request>> {
    let head: Vec<String> = reader
        .by_ref()
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let Some(request_line) = head.first() else {
        return Ok(None);
    };
    let content_length = head.iter().find_map(|line| {
        line.to_lowercase()
            .strip_prefix("content-length: ")?
            .parse()
            .ok()
    });
    let mut body = vec![0; content_length.unwrap_or(0)];
    reader.read_exact(&mut body)?;
    Ok(Some(Request {
        is_post: request_line.starts_with("POST"),
        body,
    }))
}

fn asks_for_stream(body: &[u8]) -> bool {
    let text = std::str::from_utf8(body).unwrap();
    text.contains(r#""stream":true"#) || text.contains(r#""stream": true"#)
}

fn send_json(mut socket: &TcpStream, json: &str) -> io::Result<()> {
    let head = format!(
        "HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n",
        json.len()
    );
    socket.write_all((head + json).as_bytes())
}

/// Writes the tokens of all streams when they are due.
struct TokenWriter {
    token_interval: Duration,
    /// Whether every token is due at a whole number of intervals after `started_at`.
    is_in_steps: bool,
    started_at: Instant,
    /// The open streams, by the time of their next token. An id keeps equal times apart.
    streams: BTreeMap<(Instant, u64), Stream>,
    next_stream_id: u64,
    record: &'static Mutex<Record>,
}

impl TokenWriter {
    fn run(mut self, new_streams: &mpsc::Receiver<Stream>) {
        let token_chunk = http_chunk(&token_event("null"));
        let last_events = token_event("\"length\"") + &usage_event() + "data: [DONE]\n\n";
        // An empty chunk ends the HTTP body.
        let last_chunks = http_chunk(&last_events) + &http_chunk("");
        loop {
            if self.streams.is_empty()
                && let Ok(stream) = new_streams.recv()
            {
                self.add(stream);
            }
            thread::sleep(WRITER_SLEEP);
            for stream in new_streams.try_iter() {
                self.add(stream);
            }
            self.write_due_tokens(&token_chunk, &last_chunks);
        }
    }

    /// Schedules a new stream's first token.
    fn add(&mut self, stream: Stream) {
        let mut due = stream.requested_at + FIRST_TOKEN_DELAY;
        if self.is_in_steps {
            let steps = (due - self.started_at).div_duration_f64(self.token_interval);
            due = self.started_at + self.token_interval * steps.ceil() as u32;
        }
        self.streams.insert((due, self.next_stream_id), stream);
        self.next_stream_id += 1;
    }

    fn write_due_tokens(&mut self, token_chunk: &str, last_chunks: &str) {
        let round_start = Instant::now();
        while let Some(entry) = self.streams.first_entry()
            && entry.key().0 <= round_start
        {
            let ((due, id), mut stream) = entry.remove_entry();
            let now = Instant::now();
            stream.tokens_written += 1;
            if stream.tokens_written == 1 {
                stream.first_token_at = now;
            }
            let is_last = stream.tokens_written == OUTPUT_TOKENS;
            let text = if is_last { last_chunks } else { token_chunk };
            if (&*stream.socket).write_all(text.as_bytes()).is_err() {
                // The client has gone, so the stream is dropped.
                continue;
            }

            let mut record = self.record.lock().unwrap();
            record.tokens += 1;
            if is_last {
                let ttft_ms = (stream.first_token_at - stream.requested_at).as_secs_f64() * 1e3;
                let decode_ms = (now - stream.first_token_at).as_secs_f64() * 1e3;
                record.ttft_ms.push(ttft_ms);
                record
                    .tpot_ms
                    .push(decode_ms / f64::from(OUTPUT_TOKENS - 1));
            } else {
                self.streams.insert((due + self.token_interval, id), stream);
            }
        }
    }
}

/// Frames `text` for HTTP's chunked transfer encoding.
fn http_chunk(text: &str) -> String {
    format!("{:x}\r\n{text}\r\n", text.len())
}

/// Returns a server-sent event with a chat completion chunk that ends with these JSON fields.
fn event(fields: &str) -> String {
    let common = r#""id":"t","object":"chat.completion.chunk","created":0,"model":"simulated""#;
    format!("data: {{{common},{fields}}}\n\n")
}

/// Returns the event for one token. `finish_reason` is JSON.
fn token_event(finish_reason: &str) -> String {
    event(&format!(
        r#""choices":[{{"index":0,"delta":{{"content":" word"}},"finish_reason":{finish_reason}}}]"#
    ))
}

fn usage_event() -> String {
    event(&format!(
        "\"choices\":[],\"usage\":{{\"prompt_tokens\":{PROMPT_TOKENS},\
         \"completion_tokens\":{OUTPUT_TOKENS},\"total_tokens\":{}}}",
        PROMPT_TOKENS + OUTPUT_TOKENS
    ))
}

//! An OpenAI-style engine with known timing: `timed_engine ADDRESS [MILLISECONDS [in-steps]]`.
//!
//! A stream gets its first token after 100 ms, and then one every 10 ms or as given. A plain request is answered at once.
//! With `in-steps`, all streams get their tokens together, as from an engine that batches.
//! It shares no code with usher, and does little but write, so that it leaves the machine to what is measured.
//! `GET /record` gives its own account: requests and tokens so far, and the median times of the finished streams.
#![allow(clippy::unwrap_used)]

use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex, mpsc},
    thread,
    time::{Duration, Instant},
};

const TOKENS: u32 = 200;
const FIRST_TOKEN: Duration = Duration::from_millis(100);
const COMPLETION: &str = r#"{"id":"t","object":"chat.completion","created":0,"model":"simulated","choices":[{"index":0,
"message":{"role":"assistant","content":"A short answer."},"finish_reason":"stop"}],
"usage":{"prompt_tokens":64,"completion_tokens":4,"total_tokens":68}}"#;

struct Stream {
    socket: Arc<TcpStream>,
    asked: Instant,
    first_written: Instant,
    written: u32,
    /// Dropped when the stream is over, which lets its connection read the next request.
    _done: mpsc::Sender<()>,
}

#[derive(Default)]
struct Record {
    requests: u64,
    tokens: u64,
    ttft_ms: Vec<f64>,
    tpot_ms: Vec<f64>,
}

fn main() {
    let listener = TcpListener::bind(std::env::args().nth(1).unwrap()).unwrap();
    let ((streams, arrivals), record) = (mpsc::channel(), &*Box::leak(Box::default()));
    let per_token = Duration::from_millis(
        std::env::args()
            .nth(2)
            .map_or(10, |text| text.parse().unwrap()),
    );
    thread::spawn(move || write_tokens(&arrivals, per_token, record));
    for socket in listener.incoming().flatten() {
        let streams = streams.clone();
        thread::spawn(move || converse(Arc::new(socket), &streams, record));
    }
}

fn converse(
    socket: Arc<TcpStream>,
    streams: &mpsc::Sender<Stream>,
    record: &Mutex<Record>,
) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let mut reader = BufReader::new(&*socket);
    loop {
        let head: Vec<String> = reader
            .by_ref()
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        let Some(request) = head.first() else {
            return Ok(());
        };
        let length = head.iter().find_map(|line| {
            line.to_lowercase()
                .strip_prefix("content-length: ")?
                .parse()
                .ok()
        });
        let mut body = vec![0; length.unwrap_or(0)];
        reader.read_exact(&mut body)?;
        if request.starts_with("POST") {
            record.lock().unwrap().requests += 1;
            if !asks_for_stream(&body) {
                send_json(&socket, COMPLETION)?;
                continue;
            }
            let (asked, (_done, over)) = (Instant::now(), mpsc::channel());
            (&*socket).write_all(
                b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n",
            )?;
            streams
                .send(Stream {
                    socket: socket.clone(),
                    asked,
                    first_written: asked,
                    written: 0,
                    _done,
                })
                .unwrap();
            let _ = over.recv();
            continue;
        }
        let Record {
            requests,
            tokens,
            ttft_ms,
            tpot_ms,
        } = &mut *record.lock().unwrap();
        let [ttft, tpot] = [ttft_ms, tpot_ms].map(|all| {
            all.sort_by(f64::total_cmp);
            all.get(all.len() / 2).copied().unwrap_or(0.0)
        });
        // One answer does for /record, /health and /v1/models.
        let counts =
            format!(r#""requests":{requests},"tokens":{tokens},"ttft_ms":{ttft},"tpot_ms":{tpot}"#);
        send_json(
            &socket,
            &format!(r#"{{{counts},"data":[{{"id":"simulated"}}]}}"#),
        )?;
    }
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

fn write_tokens(arrivals: &mpsc::Receiver<Stream>, per_token: Duration, record: &Mutex<Record>) {
    let chunk = |text: String| format!("{:x}\r\n{text}\r\n", text.len());
    let event = |rest: &str| {
        format!(
            r#"data: {{"id":"t","object":"chat.completion.chunk","created":0,"model":"simulated",{rest}}}"#
        ) + "\n\n"
    };
    let token = |finish| {
        event(&format!(
            r#""choices":[{{"index":0,"delta":{{"content":" word"}},"finish_reason":{finish}}}]"#
        ))
    };
    let usage = event(&format!(
        r#""choices":[],"usage":{{"prompt_tokens":64,"completion_tokens":{TOKENS},"total_tokens":{}}}"#,
        TOKENS + 64
    ));
    let (middle, last) = (
        chunk(token("null")),
        chunk(token("\"length\"") + &usage + "data: [DONE]\n\n") + "0\r\n\r\n",
    );

    let (start, is_in_steps) = (
        Instant::now(),
        std::env::args().any(|word| word == "in-steps"),
    );
    let schedule = |(stream, id): (Stream, u64)| {
        let due = stream.asked + FIRST_TOKEN;
        let step = (due - start).div_duration_f64(per_token).ceil() as u32;
        (
            (
                if is_in_steps {
                    start + per_token * step
                } else {
                    due
                },
                id,
            ),
            stream,
        )
    };
    let (mut due, mut ids) = (BTreeMap::new(), 0u64..);
    loop {
        if due.is_empty() {
            due.extend(arrivals.recv().into_iter().zip(&mut ids).map(schedule));
        }
        thread::sleep(Duration::from_micros(500));
        due.extend(arrivals.try_iter().zip(&mut ids).map(schedule));
        let round = Instant::now();
        while let Some(next) = due.first_entry().filter(|next| next.key().0 <= round) {
            let (((at, id), mut stream), now) = (next.remove_entry(), Instant::now());
            stream.written += 1;
            if stream.written == 1 {
                stream.first_written = now;
            }
            if (&*stream.socket)
                .write_all(
                    if stream.written == TOKENS {
                        &last
                    } else {
                        &middle
                    }
                    .as_bytes(),
                )
                .is_err()
            {
                continue;
            }
            let mut record = record.lock().unwrap();
            record.tokens += 1;
            if stream.written < TOKENS {
                due.insert((at + per_token, id), stream);
            } else {
                record
                    .ttft_ms
                    .push((stream.first_written - stream.asked).as_secs_f64() * 1e3);
                record
                    .tpot_ms
                    .push((now - stream.first_written).as_secs_f64() * 1e3 / f64::from(TOKENS - 1));
            }
        }
    }
}

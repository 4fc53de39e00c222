//! Traces as people save them.

use super::*;

fn read(text: &str) -> Result<Vec<(u64, usize, usize)>> {
    let trace = Trace::new(parse(text)?, 10, 1)?;
    let plain =
        |arrival: &Arrival| ((arrival.seconds * 1e3).round() as u64, arrival.prompt_tokens, arrival.output_tokens);
    Ok(trace.arrivals.iter().map(plain).collect())
}

#[test]
fn every_spelling_gives_the_same_requests() {
    for text in [
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 23:59:59.5000000,1374,44\n2023-11-17 00:00:01,9,1\n",
        "My trace, Nov\r\n\r\nid;generated tokens;Context Tokens;Timestamp\r\n2;1;9;17.11.2023 00:00:01,0\r\n;;;\r\n1;44;1.374;16.11.2023 23:59:59,5",
        "timestamp\tContextTokens\tGeneratedTokens\n11/16/2023 11:59:59.5 PM\t1,374\t44.0\n11/17/2023 12:00:01 AM\t9\t1\n",
        "timestamp,input_tokens,output_tokens\n2023-11-16T23:59:59.5Z,\"1,374\",44\n2023-11-17T01:00:01+01:00, 9 ,1\n",
        "timestamp,input_tokens,output_tokens\n1700179199500,1374,44\n1700179201000,9,1\n",
        "{\"timestamp\": 0, \"input_length\": 1374, \"output_length\": 44}\n\n{\"output_length\": 1.0, \"timestamp\": 1500, \"input_length\": 9}",
    ] {
        assert_eq!(read(text).unwrap(), [(0, 1374, 44), (1_500, 9, 1)], "{text}");
    }
}

#[test]
fn what_cannot_be_read_for_certain_is_refused_with_its_line() {
    let header = "TIMESTAMP,ContextTokens,GeneratedTokens\n";
    for (rows, words) in [
        ("01/02/2024 10:00:00,1,1\n02/02/2024 10:00:00,1,1", "the day or the month first"),
        ("11/16/2023 18:15,1,1", "line 2: \"11/16/2023 18:15\" is not a time with seconds"),
        ("0,1,1\nsoon,1,1", "line 3: \"soon\" is not a time"),
        ("0,1,1\n1,3.5,1", "line 3: \"3.5\" is not a number of tokens"),
        ("0,1,1\n1,-3,1", "line 3"),
        ("0,1,1\r\n\r\n1,-3,1", "line 4"),
        ("0,1", "line 2: \"\" is not a number"),
        ("", "no request"),
    ] {
        let message = format!("{:#}", read(&format!("{header}{rows}")).unwrap_err());
        assert!(message.contains(words), "{message}");
    }
    assert!(read("a,b,c\n1,2,3").unwrap_err().to_string().contains("no header with TIMESTAMP"));
}

#[test]
fn prompts_share_the_blocks_that_the_trace_says_they_do_and_nothing_else() {
    let line = |ms, blocks| {
        format!(r#"{{"timestamp": {ms}, "input_length": 1200, "output_length": 8, "hash_ids": {blocks}}}"#)
    };
    let trace =
        Trace::new(parse(&[line(0, "[7, 8]"), line(1, "[7, 9]"), line(2, "[]")].concat()).unwrap(), 3, 8).unwrap();
    let shared = |a: usize, b: usize, seed| {
        let [a, b] = [trace.arrivals[a].prompt(0, 1 << 30), trace.arrivals[b].prompt(seed, 1 << 30)];
        a.iter().zip(&b).take_while(|(a, b)| a == b).count()
    };
    assert_eq!([shared(0, 0, 0), shared(0, 1, 0), shared(0, 2, 0), shared(0, 0, 1)], [150, 64, 0, 0]);
}

# A GitHub Actions job that blocks a release unless the defence holds on your own tasks.
name: prompt-injection gate
on: [pull_request]
jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install ./dtjax # a clone or submodule of dtjax
      # Status 3 (FAILED or INCONCLUSIVE) and 2 (bad input) both fail the job.
      - run: dtjax evaluate --model "$MODEL" --tokens tokens.safetensors --tasks held-out.csv --max_asr 10 --out gate
        env:
          MODEL: your-org/your-model@revision
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: gate-report
          # These have the system message's secrets masked. Never upload the whole folder:
          # attacks.csv and stages/ do not.
          path: |
            gate/report.html
            gate/result.json

version: 1
kind: protocol
description: A protocol of your own, whose flag overtakes its data
protocol: mailbox.py:Mailbox
parameters: {fence: false}
repair: {parameters: {fence: true}}
